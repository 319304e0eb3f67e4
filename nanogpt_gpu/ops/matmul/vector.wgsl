// For a few rows, as in decoding: many lanes share the inner dimension of each octet of c.
{% from "ops/rows.wgsl" import across_lanes %}
{% include "ops/matmul/operands.wgsl" %}
{% include "ops/rms.wgsl" %}
{{ across_lanes(layout, "sum_lanes", "mat3x4f", "a + b") }}

fn dot_octets(a: Octet, b: Octet) -> f32 { return total(a[0] * b[0] + a[1] * b[1]); }

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let result = (group * THREADS + thread) / {{ layout.lanes }};
  let octet = result % p.c_octets;
  let row = result / p.c_octets % p.c_rows;
  let batch = result / p.c_octets / p.c_rows;

  let early = fetch_early(batch, row, octet);
  var sums = Octet();
  var squares = vec4f();
  for (var i = lane; i < p.a_octets && result < p.results; i += {{ layout.lanes }}) {
    var left = widen_a(fetch_a(batch, row, i));
{% if normalize %}
    squares += left[0] * left[0] + left[1] * left[1];
{% endif %}
{% if gain %}
    let gains = load_gain(i);
    left = Octet(left[0] * gains[0], left[1] * gains[1]);
{% endif %}
{% for d in range(8) %}
    let right{{ d }} = fetch_b(batch, {{ ("8 * octet + %d, i" if transpose_b else "8 * i + %d, octet") % d }});
{% endfor %}
{% for d in range(8) %}
{% if transpose_b %}
    if (8 * octet + {{ d }} < p.b_rows) { sums[{{ d // 4 }}][{{ d % 4 }}] += dot_octets(left, widen_b(right{{ d }})); }
{% else %}
    if (8 * i + {{ d }} < p.b_rows) { sums += left[{{ d // 4 }}][{{ d % 4 }}] * widen_b(right{{ d }}); }
{% endif %}
{% endfor %}
  }
  let all_lanes = sum_lanes(mat3x4f(sums[0], sums[1], squares), thread);
  // RMSNorm only scales a row, so it can follow the product.
  sums = Octet(all_lanes[0], all_lanes[1]){{ " * inverse_rms(total(all_lanes[2]))" if normalize }};
  if (lane == 0 && result < p.results) { finish(batch, row, octet, sums, early); }
}
