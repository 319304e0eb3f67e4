{% from "ops/rows.wgsl" import across_lanes %}
{{ across_lanes(layout, "sum_all", "vec2f", "a + b") }}

fn compute(group: u32, thread: u32) {
  var sums = vec2f();  // of the losses, and of the rows that count
  for (var first = thread; first < p.rows; first += 8 * THREADS) {
{% for i in range(8) %}
    { let row = first + {{ i }} * THREADS; sums += select(vec2f(), load_stats(2 * min(row, p.rows - 1)).zw, row < p.rows); }
{% endfor %}
  }
  sums = sum_all(sums, thread);
  if (thread < 2) {
    let only_first = vec4f(f32(thread == 0), 0, 0, 0);
    store_loss(thread, select(vec4f(), vec4f(sums.x / max(sums.y, 1)), only_first > vec4f()));
    store_count(thread, only_first * max(sums.y, 1));
  }
}
