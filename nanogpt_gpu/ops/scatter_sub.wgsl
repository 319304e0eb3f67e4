{% from "ops/rows.wgsl" import each_quad %}
{% include "ops/ids.wgsl" %}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let row = (group * THREADS + thread) / {{ layout.lanes }};
  if (row >= p.rows) { return; }
  let base = row * (padded(p.width) / 4);
  let label = element_labels(stored_index(p.first + row, p.label_width));
  let counts = u32(label) != p.ignored && check_id(label, p.width);
{% if stats %}
  // The probabilities are made again from the logits, so they are never stored.
  let summary = load_stats(2 * (p.first + row));
  let scale = element_dy(0) / element_count(0);
{% else %}
  let scale = element_dy(stored_index(p.first + row, p.label_width));
{% endif %}

{% call each_quad(layout) %}
    let probs = {{ "exp(load_x(base + quad) - summary.x) * summary.y" if stats else "load_x(base + quad)" }};
    let expected = vec4f(4 * quad + QUAD == vec4u(u32(label))) * (1 - p.smoothing) + p.smoothing / f32(p.width);
    store_out(base + quad, select(vec4f(), (probs - expected) * scale, within(quad, p.width) & vec4(counts)));
{% endcall %}
}
