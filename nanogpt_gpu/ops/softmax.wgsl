{% from "ops/rows.wgsl" import each_quad %}
{% include "ops/exponentials.wgsl" %}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let row = (group * THREADS + thread) / {{ layout.lanes }};
  let base = min(row, p.rows - 1) * (padded(p.width) / 4);
  let summary = summarize(base, lane, thread);
  if (row >= p.rows) { return; }
{% call each_quad(layout) %}
    store_y(base + quad, select(vec4f(), exp(load_x(base + quad) - summary.x) / summary.y, within(quad, p.width)));
{% endcall %}
}
