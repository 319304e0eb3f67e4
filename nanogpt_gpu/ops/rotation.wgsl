{# Defines `rotated_x`, which gives a quad of the row at `base` of tensor `x`, turned for `position`. #}
{% macro rotation(x) %}
{% set direction = "-1.0" if backward else "1.0" %}
fn rotated_{{ x }}(base: u32, quad: u32, position: u32) -> vec4f {
  let value = load_{{ x }}(base + quad);
  let angles = position * padded(p.rotary_dim);
{% if interleaved %}
  let turn = load_table(angles / 4 + min(quad, (p.rotary_dim - 1) / 4));
  let rotated = value * turn.xxzz + value.yxwz * turn.yyww * ({{ direction }} * vec4f(-1, 1, -1, 1));
{% else %}
  let pairs = p.rotary_dim / 2;
  let column = min(4 * quad + QUAD, vec4u(p.rotary_dim - 1));
  let leads = column < vec4u(pairs);
  let partner = 4 * base + select(column - pairs, column + pairs, leads);
  let pair = angles + 2 * select(column - pairs, column, leads);
  let other = vec4f({% for c in "xyzw" %}element_{{ x }}(partner.{{ c }}), {% endfor %});
  let cosine = vec4f({% for c in "xyzw" %}element_table(pair.{{ c }}), {% endfor %});
  let sine = vec4f({% for c in "xyzw" %}element_table(pair.{{ c }} + 1), {% endfor %});
  let rotated = value * cosine + other * sine * {{ direction }} * select(vec4f(1), vec4f(-1), leads);
{% endif %}
  return select(value, rotated, within(quad, p.rotary_dim));
}
{% endmacro %}
