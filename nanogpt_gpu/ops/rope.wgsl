// Forwards: RMSNorm, if asked for, then the rotation. Backwards: the opposite rotation, then RMSNormGrad.
{% from "ops/rows.wgsl" import each_quad, across_lanes %}
{% from "ops/rotation.wgsl" import angles, rotation with context %}
{{ angles(("u32(past.x)" if past else "p.past_len") ~ " + p.time") }}
{% if normalize %}
{% include "ops/rms.wgsl" %}
{{ across_lanes(layout, "row_sum", "f32", "a + b") }}
{% endif %}
{% if fault %}
{% include "ops/ids.wgsl" %}
{% endif %}

fn position_of(row: u32, rows: u32) -> u32 {
{% if positions %}
  let position = element_positions(row / (rows / p.batch) * padded(p.time) + row % p.time);
{% else %}
  let position = i32(row % p.time) + {{ "past.x" if past else "i32(p.past_len)" }};
{% endif %}
{% if fault %}
  check_id(position, p.length);
{% endif %}
  return u32(position);
}

{% for x in (["q", "k"] if k else ["q"]) %}
{{ rotation(x) }}
{{ rotation(x ~ "_saved") if q_saved }}
fn rotate_{{ x }}(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let row = (group * THREADS + thread) / {{ layout.lanes }};
  let base = min(row, p.{{ x }}_rows - 1) * (padded(p.width) / 4);
  let position = position_of(min(row, p.{{ x }}_rows - 1), p.{{ x }}_rows);

  var rotated = array<vec4f, {{ layout.turns }}>();
  var normed = array<vec4f, {{ layout.turns }}>();  // backwards: the forward result, turned back
  var sum = 0.0;
{% call each_quad(layout) %}
    rotated[turn] = rotated_{{ x }}(base, quad, position);
{% if q_saved %}
    normed[turn] = rotated_{{ x }}_saved(base, quad, position);
{% endif %}
    sum += dot(rotated[turn], {{ "normed" if q_saved else "rotated" }}[turn]);
{% endcall %}
{% if normalize %}
  // A rotation keeps a row's length, so the norm can follow it.
  let scale_at = {{ "p.q_rows + " if x == "k" }}row;
  let r = {{ "scales[scale_at]" if q_saved else "inverse_rms(row_sum(sum, thread))" }};
  {{ "sum = row_sum(sum, thread);" if q_saved }}
{% endif %}

  if (row >= p.{{ x }}_rows) { return; }
{% if scales_out %}
  if (lane == 0) { scales_out[scale_at] = r; }
{% endif %}
{% call each_quad(layout) %}
{% if q_saved %}
    store_{{ x }}_out(base + quad, rms_gradient(rotated[turn], normed[turn], r, sum));
{% else %}
    store_{{ x }}_out(base + quad, rotated[turn]{{ " * r" if normalize }});
{% endif %}
{% endcall %}
}

{% endfor %}
fn compute(group: u32, thread: u32) {
  if (group < p.q_groups) { rotate_q(group, thread); }{{ " else { rotate_k(group - p.q_groups, thread); }" if k }}
}
