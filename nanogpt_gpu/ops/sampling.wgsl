// One workgroup draws one row's token. Nothing is sorted: a cut-off is found a byte at a time, from
// histograms. They count in integers, so the order of the atomics does not change the result.
{% from "ops/rows.wgsl" import across_lanes %}
{% if seed %}
{% include "ops/random.wgsl" %}
{% endif %}
{{ across_lanes(layout, "row_best", "vec2f", "better(a, b)") }}

{# Runs the body for each `quad` of `logits` that this lane owns. Several loads are in flight, since one
   workgroup alone would wait for each in turn. #}
{% macro each_quad() %}
  for (var first = lane; 4 * first < p.choices; first += {{ layout.turns }} * THREADS) {
{% for turn in range(layout.turns) %}
    let logits{{ turn }} = load_x(row * (padded(p.width) / 4) + min(first + {{ turn }} * THREADS, (p.choices - 1) / 4));
{% endfor %}
{% for turn in range(layout.turns) %}
    {
    let quad = first + {{ turn }} * THREADS;
    let logits = logits{{ turn }};
    let allowed = within(quad, p.choices){{ " & (rank(logits) >= vec4u(lowest))" if by_count or by_mass }};
{{ caller() }}
    }
{% endfor %}
  }
{% endmacro %}

// Of two (score, token) pairs, the higher score, and in a tie the first token.
fn better(a: vec2f, b: vec2f) -> vec2f { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }

{% if by_count or by_mass %}
const BYTES = {{ 2 if x.packed else 4 }}u;
var<workgroup> bins: array<atomic<u32>, 256>;
var<workgroup> found: vec2u;  // a byte, and what the bins above it weigh

// Integers whose first BYTES bytes are in the same order as the floats.
fn rank(logits: vec4f) -> vec4u {
{% if x.packed %}
  let bits = (pack_quad(logits).xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000);
{% else %}
  let bits = bitcast<vec4u>(logits);
{% endif %}
  return select(bits | vec4u(0x80000000), ~bits, bits > vec4u(0x80000000));
}

{# Defines `name`, which gives the highest rank from which the logits of at least rank `lowest` weigh `goal`. #}
{% macro cut_off(name, weights) %}
fn {{ name }}(goal: u32, lowest: u32, row: u32, lane: u32, peak: f32, scale: f32) -> u32 {
  var cut = 0u;
  var missing = goal;
  for (var known = 0u; known < 8 * BYTES; known += 8) {
    atomicStore(&bins[lane], 0);
    workgroupBarrier();
    if (lane == 0) { found = vec2u(); }
{% call each_quad() %}
    let bin = (rank(logits) ^ vec4u(cut)) >> vec4u(24 - known);  // past 255 if an earlier byte differs
    let weights = select(vec4u(), {{ weights }}, allowed & (bin < vec4u(256)));
{% for c in "xyzw" %}
    if (weights.{{ c }} > 0) { atomicAdd(&bins[bin.{{ c }}], weights.{{ c }}); }
{% endfor %}
{% endcall %}
    workgroupBarrier();
    let own = atomicLoad(&bins[lane]);
    var above = 0u;
    for (var bin = lane + 1; bin < 256 && own > 0; bin++) { above += atomicLoad(&bins[bin]); }
    if (above < missing && missing <= above + own) { found = vec2u(lane, above); }
    workgroupBarrier();
    cut |= found.x << (24 - known);
    missing -= found.y;
  }
  return max(cut, lowest);
}
{% endmacro %}
{{ cut_off("count_cut_off", "vec4u(1)") if by_count }}
{{ cut_off("mass_cut_off", "vec4u(odds(logits, peak) * scale + 0.5)") if by_mass }}
{% endif %}

{% if by_mass %}
const WHOLE_MASS = 2147483648.0;
fn odds(logits: vec4f, peak: f32) -> vec4f { return exp(clamp((logits - peak) / p.temperature, vec4f(-100), vec4f())); }

// Of two pairs (peak, sum of odds against that peak), the pair for both.
fn merge(a: vec2f, b: vec2f) -> vec2f {
  let peak = max(a.x, b.x);
  return vec2f(peak, dot(vec2f(a.y, b.y), odds(vec4f(a.x, b.x, peak, peak), peak).xy));
}
{{ across_lanes(layout, "merge_lanes", "vec2f", "merge(a, b)") }}
{% endif %}

fn compute(row: u32, lane: u32) {
  var lowest = 0u;
{% if by_count %}
  lowest = count_cut_off(p.top_k, lowest, row, lane, 0, 0);
{% endif %}
{% if by_mass %}
  var mass = vec2f(LOWEST, 0);
{% call each_quad() %}
    let peak = largest(select(vec4f(LOWEST), max(logits, vec4f(LOWEST)), allowed));
    mass = merge(mass, vec2f(peak, total(select(vec4f(), odds(logits, peak), allowed))));
{% endcall %}
  mass = merge_lanes(mass, lane);
  lowest = mass_cut_off(max(1, u32(p.top_p * WHOLE_MASS)), lowest, row, lane, mass.x, WHOLE_MASS / mass.y);
{% endif %}

{% if seed %}
  let key = random_key();
{% endif %}
  var best = vec2f(LOWEST, -1);
  var broken = false;
{% call each_quad() %}
    // By the bits, since a compiler may assume that there is no NaN or infinity.
    let raw = bitcast<vec4u>(logits);
    broken |= any(within(quad, p.choices) & ((raw << vec4u(1)) >= vec4u(0xff000000)) & (raw != vec4u(0xff800000)));
    let token = 4 * quad + QUAD;
    var scores = select(vec4f(LOWEST), logits, allowed);
{% if seed %}
    if (any(allowed)) {
      let bits = vec4u({% for c in "xyzw" %}random_bits(key, row * p.choices + token.{{ c }}), {% endfor %});
      // A GPU's log may round to 0 just below 1.
      let gumbel = -log(max(-log((vec4f(bits >> vec4u(9)) + 0.5) / 8388608), vec4f(5e-8)));
      scores = select(scores, logits + p.temperature * gumbel, allowed);
    }
{% endif %}
{% for c in "xyzw" %}
    best = select(best, vec2f(scores.{{ c }}, f32(token.{{ c }})), scores.{{ c }} > best.x);
{% endfor %}
{% endcall %}
  best = row_best(select(best, vec2f(-LOWEST, -1), broken), lane);
  if (lane < 2) { store_tokens(2 * row + lane, vec4i(select(0, i32(best.y), lane == 0), 0, 0, 0)); }
}
