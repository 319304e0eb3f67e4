{% include "ops/exponentials.wgsl" %}
{% include "ops/ids.wgsl" %}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let row = (group * THREADS + thread) / {{ layout.lanes }};
  let base = min(row, p.rows - 1) * (padded(p.width) / 4);
  let summary = summarize(base, lane, thread);
  if (row >= p.rows || lane != 0) { return; }

  var counted = vec2f();  // the row's loss, and 1
  let label = element_labels(stored_index(p.first + row, p.label_width));
  if (u32(label) != p.ignored && check_id(label, p.width)) {
    var expected = element_x(4 * base + u32(label));
    if (p.smoothing > 0) { expected = mix(expected, summary.z / f32(p.width), p.smoothing); }
    counted = vec2f(log(summary.y) + (summary.x - expected), 1);
  }
  store_stats(2 * (p.first + row), vec4f(summary.x, 1 / summary.y, counted));
  store_stats(2 * (p.first + row) + 1, vec4f());
}
