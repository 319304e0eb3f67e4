// One workgroup draws one row's token. Cut-offs are found by bisection, so nothing is sorted.
{% from "ops/rows.wgsl" import each_quad, across_lanes %}
{% include "ops/random.wgsl" %}
{{ across_lanes(layout, "row_sum", "f32", "a + b") }}
{{ across_lanes(layout, "row_max", "f32", "max(a, b)") }}
{{ across_lanes(layout, "row_best", "vec2f", "better(a, b)") }}

// Of two (score, token) pairs, the higher score, and in a tie the first token.
fn better(a: vec2f, b: vec2f) -> vec2f { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }

// Integers in the same order as the floats.
fn rank(logits: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(logits);
  return select(bits | vec4u(0x80000000), ~bits, bits >= vec4u(0x80000000));
}

// The sum of exp((logit - peak) * sharpness) over the logits of at least this rank.
fn weight_from(lowest: u32, base: u32, lane: u32, peak: f32, sharpness: f32) -> f32 {
  var sum = 0.0;
{% call each_quad(layout) %}
    let logits = load_x(base + quad);
    let weights = exp(max(logits - peak, vec4f(LOWEST)) * sharpness);
    sum += total(select(vec4f(), weights, within(quad, p.width) & (rank(logits) >= vec4u(lowest))));
{% endcall %}
  workgroupBarrier();  // the last call's sums may still be read
  return row_sum(sum, lane);
}

// The highest rank from which the logits weigh at least `goal`.
fn cut_off(goal: f32, base: u32, lane: u32, peak: f32, sharpness: f32) -> u32 {
  var lowest = 0u;
  for (var bit = 0x80000000u; bit != 0; bit >>= 1) {
    lowest |= select(0, bit, weight_from(lowest | bit, base, lane, peak, sharpness) >= goal);
  }
  return lowest;
}

fn compute(row: u32, lane: u32) {
  let base = row * (padded(p.width) / 4);
  var lowest = 0u;
{% if by_count %}
  lowest = cut_off(p.top_k, base, lane, 0, 0);
{% endif %}
{% if by_mass %}
  var peak = LOWEST;
{% call each_quad(layout) %}
    peak = max(peak, largest(select(vec4f(LOWEST), load_x(base + quad), within(quad, p.width))));
{% endcall %}
  peak = row_max(peak, lane);
  let goal = p.top_p * weight_from(lowest, base, lane, peak, 1 / p.temperature);
  lowest = max(lowest, cut_off(goal, base, lane, peak, 1 / p.temperature));
{% endif %}

  let key = random_key();
  var best = vec2f(LOWEST, 0);
{% call each_quad(layout) %}
    let logits = load_x(base + quad);
    let token = 4 * quad + QUAD;
    let bits = vec4u({% for c in "xyzw" %}random_bits(key, row * p.width + token.{{ c }}), {% endfor %});
    // A GPU's log may round to 0 just below 1.
    let gumbel = -log(max(-log((vec4f(bits >> vec4u(9)) + 0.5) / 8388608), vec4f(5e-8)));
    let allowed = within(quad, p.width) & (rank(logits) >= vec4u(lowest));
    let scores = select(vec4f(LOWEST), logits + p.temperature * gumbel, allowed);
{% for c in "xyzw" %}
    best = better(best, vec2f(scores.{{ c }}, f32(token.{{ c }})));
{% endfor %}
{% endcall %}
  best = row_best(best, lane);
  if (lane < 2) { store_tokens(2 * row + lane, vec4i(select(0, i32(best.y), lane == 0), 0, 0, 0)); }
}
