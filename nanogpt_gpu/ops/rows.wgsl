{# Runs the body for each `quad` of the row that this `lane` owns. A short loop is unrolled, so that
   its loads are in flight together; `turn` counts them. #}
{% macro each_quad(layout) %}
{% if layout.turns <= 4 %}
{% for turn in range(layout.turns) %}
  { let turn = {{ turn }}u; let quad = lane + {{ turn * layout.lanes }}; {{ "" if layout.exact else "if (quad < padded(p.width) / 4) " }}{
{{ caller() }}
  } }
{% endfor %}
{% else %}
  for (var quad = lane; quad < padded(p.width) / 4; quad += {{ layout.lanes }}) {
    let turn = quad / {{ layout.lanes }};
{{ caller() }}
  }
{% endif %}
{% endmacro %}

{# Defines `name(value, thread)`, which gives every lane of a row all their values, combined.
   `combine` is an expression of `a` and `b`. The order is fixed, so the bits are too. #}
{% macro across_lanes(layout, name, type, combine) %}
{% set survivors = [layout.lanes, 8 if layout.lanes <= 64 else 16] | min %}
var<workgroup> {{ name }}_values: array<{{ type }}, THREADS>;

fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
  let first = thread / {{ layout.lanes }} * {{ layout.lanes }};
  var a = value;
  {{ name }}_values[thread] = a;
  workgroupBarrier();
{% if survivors < layout.lanes %}
  if (thread - first < {{ survivors }}) {
{% for i in range(survivors, layout.lanes, survivors) %}
    { let b = {{ name }}_values[thread + {{ i }}]; a = {{ combine }}; }
{% endfor %}
    {{ name }}_values[thread] = a;
  }
  workgroupBarrier();
{% endif %}
  a = {{ name }}_values[first];
{% for i in range(1, survivors) %}
  { let b = {{ name }}_values[first + {{ i }}]; a = {{ combine }}; }
{% endfor %}
  return a;
}
{% endmacro %}
