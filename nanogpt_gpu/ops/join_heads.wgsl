// Lays the heads of q, k and v side by side, as the columns of the product that made them.
{% macro fetch(name, access, type) %}
fn {{ name }}(row: u32, column: u32) -> {{ type }} {
  let head = column / p.size;
  let is_query = head < p.heads;
  let own_head = select((head - p.heads) % p.kv_heads, head, is_query);
  let own_row = (row / p.time * select(p.kv_heads, p.heads, is_query) + own_head) * p.time + row % p.time;
  let i = (own_row * padded(p.size) + column % p.size){{ " / 4" if access == "load" }};
  if (is_query) { return {{ access }}_q(i); }
  if (head < p.heads + p.kv_heads) { return {{ access }}_k(i); }
  if (column < p.width) { return {{ access }}_v(i); }
  return {{ type }}();
}
{% endmacro %}
{% if aligned %}
{{ fetch("quad_at", "load", "vec4f") }}
{% else %}
{{ fetch("one_at", "element", "f32") }}
fn quad_at(row: u32, column: u32) -> vec4f { return vec4f({% for d in range(4) %}one_at(row, column + {{ d }}), {% endfor %}); }
{% endif %}

fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  let row_quads = padded(p.width) / 4;
  if (i < p.quads) { store_out(i, quad_at(i / row_quads, i % row_quads * 4)); }
}
