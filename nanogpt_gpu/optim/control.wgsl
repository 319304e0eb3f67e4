{% from "ops/rows.wgsl" import across_lanes %}
{{ across_lanes(layout, "sum_all", "f32", "a + b") }}

fn compute(group: u32, thread: u32) {
  var sum = 0.0;
  for (var i = thread; i < p.count; i += THREADS) { sum += squares[i]; }
  sum = sum_all(sum, thread);
  if (thread != 0) { return; }

  // By the exponent's bits, since a compiler may assume that no float is NaN.
  let finite = (bitcast<u32>(sum) & 0x7f800000) != 0x7f800000;
  let norm = sqrt(sum);
  let row = u32(counters[0]) % {{ log_length }} * padded(4);
  ring[row] = loss[0];
  ring[row + 1] = norm;
  ring[row + 2] = loss_scale[0];
  ring[row + 3] = f32(!finite);

  orders[0] = 0;
  orders[1] = rate[0];
  if (finite) {
    orders[0] = select(1, min(1, p.clip / (norm + 1e-6)), p.clip > 0) / loss_scale[0];
    // 1 - beta^steps, by a recurrence, which keeps digits that `pow` would lose.
    orders[2] += p.forget1 * (1 - orders[2]);
    orders[3] += p.forget2 * (1 - orders[3]);
  }
  counters[0] += 1;
  counters[1] += 1;
{% if dynamic %}
  if (!finite || counters[1] == {{ calm_steps }}) {
    loss_scale[0] = clamp(loss_scale[0] * select(0.5, 2.0, finite), 1, {{ largest_scale }});
    counters[1] = 0;
  }
{% endif %}
}
