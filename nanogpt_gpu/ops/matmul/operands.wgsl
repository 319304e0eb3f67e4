{# The loader and the epilogue, which every inner loop shares. #}
{% if formula %}
{% include "ops/formula.wgsl" %}
{% endif %}
{% if seed %}
{% include "ops/mask.wgsl" %}
{% endif %}

{# Where an octet of an operand is stored. A product may take only a window of its columns. #}
{% macro index(name) -%}
(batch * p.{{ name }}_rows + row) * p.{{ name ~ ("_stride + p.%s_first" % name if name in windows else "_octets") }} + octet
{%- endmacro %}

{# Runs `access(tensor)` on index `i` of the tensor that holds (batch, row, octet) of an operand. #}
{% macro locate(name) %}
{% if heads and heads.operand == name %}
{% set _, q_heads, kv_heads, octets, fixed_time = heads %}
  let time = {{ "%du" % fixed_time if fixed_time else "p.time" }};
  let head = octet / {{ octets }};
  let is_query = head < {{ q_heads }};
  let own_head = select((head - {{ q_heads }}) % {{ kv_heads }}, head, is_query);
  let own_heads = select({{ kv_heads }}u, {{ q_heads }}u, is_query);
  let i = ((row / time * own_heads + own_head) * time + row % time) * {{ octets }} + octet % {{ octets }};
  if (is_query) { {{ caller("q") }} } else if (head < {{ q_heads + kv_heads }}) { {{ caller("k") }} } else { {{ caller("v") }} }
{% else %}
  let i = {{ index(name) }};
  {{ caller(name) }}
{% endif %}
{% endmacro %}

{% for name, tensor in (("a", a | default(q)), ("b", b | default(q))) %}
alias Stored_{{ name }} = {{ "vec4u" if tensor.packed else "Octet" }};

fn inside_{{ name }}(row: u32, octet: u32) -> bool { return (row < p.{{ name }}_rows) & (octet < p.{{ name }}_octets); }

fn fetch_{{ name }}(batch: u32, any_row: u32, any_octet: u32) -> Stored_{{ name }} {
  let row = {{ "any_row" if whole else "min(any_row, p.%s_rows - 1)" % name }};
  let octet = {{ "any_octet" if whole else "min(any_octet, p.%s_octets - 1)" % name }};
{% call(part) locate(name) %}return raw_{{ part }}(i);{% endcall %}
}

fn widen_{{ name }}(stored: Stored_{{ name }}) -> Octet { return {{ "unpack_octet" if tensor.packed }}(stored); }

{% endfor %}
{% if formula %}
{{ formula }}
{% endif %}

// What the epilogue reads from memory, apart from it so that the loads can start before the sums are ready.
{% set extras = {"bias": bias_by_row and bias, "saved": saved, "addend": addend}.items() | selectattr(1) | list %}
struct Early {
{% for name, tensor in extras %}
  {{ name }}: {{ "vec4u" if tensor.packed else "Octet" }},
{% else %}
  nothing: u32,
{% endfor %}
}

fn can_load() -> bool { return p.c_octets > 0; }

fn fetch_early(batch: u32, row: u32, octet: u32) -> Early {
  let at = {{ index("c") }};
  return Early({% for name, _ in extras %}raw_{{ name }}(at), {% endfor %});
}

fn finish(batch: u32, row: u32, octet: u32, sums: Octet, early: Early) {
{% if not whole %}
  if (row >= p.c_rows || octet >= p.c_octets) { return; }
{% endif %}
  let at = {{ index("c") }};
{% for name, tensor in extras %}
  let {{ name }} = {{ "unpack_octet" if tensor.packed }}(early.{{ name }});
{% endfor %}
  var value = sums{{ " + bias" if bias_by_row else " + load_bias(%soctet)" % ("p.c_first + " if "c" in windows else "") if bias }};
{% if before %}
  store_before(at, value);
{% endif %}
{% if formula %}
  value = Octet({% for half in (0, 1) %}formula({{ "saved[%d], " % half if saved }}value[{{ half }}]), {% endfor %});
{% endif %}
{% if seed %}
  value = drop_octet(value, mask_key(), at);
{% endif %}
  value = p.scale * value{{ " + p.addend_scale * addend" if addend }};
{% call(part) locate("c") %}store_{{ part }}(i, value);{% endcall %}
}
