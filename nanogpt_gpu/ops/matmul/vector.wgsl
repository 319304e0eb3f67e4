// For a few rows, as in decoding: many lanes share the inner dimension of each octet of c.
{% from "ops/rows.wgsl" import across_lanes %}
{% include "ops/matmul/operands.wgsl" %}
{{ across_lanes(layout, "sum_lanes", "Octet", "a + b") }}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let result = (group * THREADS + thread) / {{ layout.lanes }};
  let octet = result % p.c_octets;
  let row = result / p.c_octets % p.c_rows;
  let batch = result / p.c_octets / p.c_rows;

  let early = fetch_early(batch, row, octet);
  var sums = Octet();
  for (var i = lane; i < p.a_octets && result < p.results; i += {{ layout.lanes }}) {
    let left = widen_a(fetch_a(batch, row, i));
{% for d in range(8) %}
    let right{{ d }} = fetch_b(batch, 8 * i + {{ d }}, octet);
{% endfor %}
{% for d in range(8) %}
    sums += left[{{ d // 4 }}][{{ d % 4 }}] * widen_b(right{{ d }});
{% endfor %}
  }
  sums = sum_lanes(sums, thread);
  if (lane == 0 && result < p.results) { finish(batch, row, octet, sums, early); }
}
