{% from "ops/rows.wgsl" import each_quad, across_lanes %}
{{ across_lanes(layout, "row_sum", "f32", "a + b") }}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let row = (group * THREADS + thread) / {{ layout.lanes }};
  let base = min(row, p.rows - 1) * (padded(p.width) / 4);
  var mean = 0.0;
{% call each_quad(layout) %}
    mean += dot(load_y(base + quad), load_dy(base + quad));
{% endcall %}
  mean = row_sum(mean, thread);
  if (row >= p.rows) { return; }
{% call each_quad(layout) %}
    store_dx(base + quad, select(vec4f(), load_y(base + quad) * (load_dy(base + quad) - mean), within(quad, p.width)));
{% endcall %}
}
