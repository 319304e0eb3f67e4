{% from "ops/strides.wgsl" import coordinates, offset %}
{% include "ops/formula.wgsl" %}

{{ formula }}

alias Quad = vec4<{{ "i32" if out.format == "i32" else "f32" }}>;

fn result_at(i: u32) -> Quad {
  let quad = i % p.row_quads;
  {{ coordinates("i / p.row_quads", axes) }}
{% for kind in kinds %}
{% set name = "abcdefg"[loop.index0] %}
{% if kind == "number" %}
  let {{ name }} = Quad({{ "i32" if out.format == "i32" }}(p.{{ name }}));
{% elif kind == "same" %}
  let {{ name }} = Quad(load_{{ name }}(i));
{% elif kind == "rows" %}
  let {{ name }} = Quad(load_{{ name }}(({{ offset(name, axes) }}) / 4 + quad));
{% else %}
  let {{ name }} = Quad(vec4(element_{{ name }}({{ offset(name, axes) }})));
{% endif %}
{% endfor %}
  let result = formula({{ "abcdefg"[:kinds | length] | join(", ") }});
  return {{ "select(Quad(), result, within(quad, p.width))" if ragged else "result" }};
}

fn compute(group: u32, thread: u32) {
  let first = group * THREADS * {{ turns }} + thread;
{% for turn in range(turns) %}
  let result{{ turn }} = result_at(min(first + {{ turn }} * THREADS, p.quads - 1));
{% endfor %}
{% for turn in range(turns) %}
  if (first + {{ turn }} * THREADS < p.quads) { store_out(first + {{ turn }} * THREADS, result{{ turn }}); }
{% endfor %}
}
