{# Defines `pair_at` and `quad_at`: cos and sin for one pair, and for the two pairs of a quad. See RopeCache.table. #}
{% macro angles(reached) %}
{% if dynamic %}
fn pair_at(position: u32, pair: u32) -> vec2f {
  let at = (min({{ reached }}, p.length) - 1) * padded(p.rotary_dim) + 2 * pair;
  // The product counts 2^32 to a turn, so it sheds whole turns as it wraps, and loses no digit.
  let coarse = f32(bitcast<i32>((u32(element_table(at) * 0x1p24f) << 8) * position)) * 0x1p-32f;
  let angle = 6.283185307179586 * (coarse + f32(position) * element_table(at + 1));
  return vec2f(cos(angle), sin(angle));
}
fn quad_at(position: u32, quad: u32) -> vec4f { return vec4f(pair_at(position, 2 * quad), pair_at(position, 2 * quad + 1)); }
{% else %}
fn pair_at(position: u32, pair: u32) -> vec2f {
  let at = position * padded(p.rotary_dim) + 2 * pair;
  return vec2f(element_table(at), element_table(at + 1));
}
fn quad_at(position: u32, quad: u32) -> vec4f { return load_table(position * padded(p.rotary_dim) / 4 + quad); }
{% endif %}
{% endmacro %}

{# Defines `rotated_x`, which gives a quad of the row at `base` of tensor `x`, turned for `position`. #}
{% macro rotation(x) %}
{% set direction = "-1.0" if backward else "1.0" %}
fn rotated_{{ x }}(base: u32, quad: u32, position: u32) -> vec4f {
  let value = load_{{ x }}(base + quad);
{% if interleaved %}
  let turn = quad_at(position, min(quad, (p.rotary_dim - 1) / 4));
  let rotated = value * turn.xxzz + value.yxwz * turn.yyww * ({{ direction }} * vec4f(-1, 1, -1, 1));
{% else %}
  let pairs = p.rotary_dim / 2;
  if (pairs % 4 == 0) {  // then a quad's partners are a quad too
    let own = min(quad, pairs / 2 - 1);
    let leads = own < pairs / 4;
    let first = select(own - pairs / 4, own, leads);
    let other = load_{{ x }}(base + select(first, own + pairs / 4, leads)) * select(1.0, -1.0, leads);
    let low = quad_at(position, 2 * first);
    let high = quad_at(position, 2 * first + 1);
    return select(value, value * vec4f(low.xz, high.xz) + other * vec4f(low.yw, high.yw) * {{ direction }}, own == quad);
  }
  let column = min(4 * quad + QUAD, vec4u(p.rotary_dim - 1));
  let leads = column < vec4u(pairs);
  let partner = 4 * base + select(column - pairs, column + pairs, leads);
  let pair = select(column - pairs, column, leads);
  let other = vec4f({% for c in "xyzw" %}element_{{ x }}(partner.{{ c }}), {% endfor %});
  let turns = transpose(mat4x2f({% for c in "xyzw" %}pair_at(position, pair.{{ c }}), {% endfor %}));
  let rotated = value * turns[0] + other * turns[1] * {{ direction }} * select(vec4f(1), vec4f(-1), leads);
{% endif %}
  return select(value, rotated, within(quad, p.rotary_dim));
}
{% endmacro %}
