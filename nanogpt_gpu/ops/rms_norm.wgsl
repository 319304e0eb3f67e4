{% from "ops/rows.wgsl" import each_quad, across_lanes %}
{% include "ops/rms.wgsl" %}
{% include "ops/centring.wgsl" %}
{{ across_lanes(layout, "row_sum", "f32", "a + b") }}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let row = (group * THREADS + thread) / {{ layout.lanes }};
  let base = min(row, p.rows - 1) * (padded(p.width) / 4);  // spare threads must reach the barriers too
  let mean = row_mean(base, lane, thread);

  var squares = vec4f();
{% call each_quad(layout) %}
    let value = less(load_x(base + quad), mean, quad);
    squares += value * value;
{% endcall %}
  let r = inverse_rms(row_sum(total(squares), thread));

  if (row >= p.rows) { return; }
{% call each_quad(layout) %}
    var value = less(load_x(base + quad), mean, quad) * r * gain(quad);
{% if shift %}
    value += load_shift({{ "base + " if shift_by_row }}quad);
{% endif %}
    store_y(base + quad, value);
{% endcall %}
}
