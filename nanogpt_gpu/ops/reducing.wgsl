const LANES = {{ lanes }}u;
const RESULTS = THREADS / LANES;
var<workgroup> partials: array<vec4f, THREADS>;

{% if how == "sum" %}
fn combine(a: vec4f, b: vec4f) -> vec4f { return a + b; }
{% else %}
// `max` may drop a NaN, which NumPy's keeps.
fn combine(a: vec4f, b: vec4f) -> vec4f {
  return select(a, b, (b > a) | ((bitcast<vec4u>(b) & vec4u(0x7fffffff)) > vec4u(0x7f800000)));
}
{% endif %}

fn compute(group: u32, thread: u32) {
  // Neighbouring threads read neighbouring quads: along a row, or across the results.
  let lane = thread {{ "% LANES" if along_rows else "/ RESULTS" }};
  let result = group * RESULTS + thread {{ "/ LANES" if along_rows else "% RESULTS" }};
  let piece_length = (p.length + p.pieces - 1) / p.pieces;
  let start = result / p.inner % p.pieces * piece_length;
  let base = result / p.inner / p.pieces * p.length * p.inner + result % p.inner;

  // Minus infinity is made at run time, since WGSL refuses it as a constant.
  let nothing = {{ "vec4f()" if how == "sum" else "vec4f(bitcast<f32>(0xff800000 * min(p.groups, 1)))" }};
  var value = nothing;
  if (result < p.results) {
    let end = min(start + piece_length, p.length);
    var i = start + lane;
    // Several loads are in flight while there are enough, or each would wait for the one before.
{% for loads in (8, 4, 1) %}
    while (i + {{ loads - 1 }} * LANES < end) {
{% for k in range(loads) %}
      let next{{ k }} = load_x(base + (i + {{ k }} * LANES) * p.inner);
{% endfor %}
{% for k in range(loads) %}
      value = combine(value, {{ ("select(nothing, next%d, within(i, p.width))" if along_rows else "next%d") % k }});
      i += LANES;
{% endfor %}
    }
{% endfor %}
  }
  for (var gap = LANES / 2; gap > 0; gap /= 2) {
    if (lane >= gap && lane < 2 * gap) { partials[thread] = value; }
    workgroupBarrier();
    if (lane < gap) { value = combine(value, partials[thread + gap{{ " * RESULTS" if not along_rows }}]); }
  }
  if (lane != 0 || result >= p.results) { return; }
{% if along_rows %}
  value = combine(value, value.zwxy);
  store_out(2 * result, vec4f(combine(value, value.yxwz).x{{ " / p.divisor" if divides }}, 0, 0, 0));
  store_out(2 * result + 1, vec4f());
{% else %}
  store_out(result, value{{ " / p.divisor" if divides }}{{ " + load_addend(result)" if addend }});
{% endif %}
}
