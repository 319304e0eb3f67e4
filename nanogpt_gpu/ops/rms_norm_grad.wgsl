{% from "ops/rows.wgsl" import each_quad, across_lanes %}
{% include "ops/rms.wgsl" %}
{% include "ops/centring.wgsl" %}
{{ across_lanes(layout, "row_sum", "vec3f", "a + b") }}

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ layout.lanes }};
  let lane_set = (group * THREADS + thread) / {{ layout.lanes }};
{% if partials %}
  var dgamma = array<vec4f, {{ layout.turns }}>();
{% endif %}

  for (var i = 0u; i < p.repeats; i++) {
    let row = i * p.sets + lane_set;
    let base = min(row, p.rows - 1) * (padded(p.width) / 4);
    let mean = row_mean(base, lane, thread);

{% set early_addend = addend and layout.turns <= 4 %}
{% if early_addend %}
    var addends = array<vec4f, {{ layout.turns }}>();
    if (row < p.rows) {  // loaded here, so that it arrives while the sums are made
{% call each_quad(layout) %}addends[turn] = load_addend(base + quad);{% endcall %}
    }
{% endif %}
    var sums = vec3f();  // of x^2, g x and g
{% call each_quad(layout) %}
    let value = less(load_x(base + quad), mean, quad);
    let g = load_dy(base + quad) * gain(quad);
    sums += vec3f(dot(value, value), dot(g, value), total(g));
{% endcall %}
    sums = row_sum(sums, thread);
    let r = inverse_rms(sums.x);

    if (row < p.rows && lane_set < p.sets) {
{% call each_quad(layout) %}
    let value = less(load_x(base + quad), mean, quad);
    let upstream = load_dy(base + quad);
    let g = less(upstream * gain(quad), sums.z / f32(p.width), quad);
    store_dx(base + quad, rms_gradient(g, value * r, r, sums.y * r){{ " + addends[turn]" if early_addend else " + load_addend(base + quad)" if addend }});
{% if partials %}
    dgamma[turn] += upstream * value * r;
{% endif %}
{% endcall %}
    }
{% if partials %}
    workgroupBarrier();  // the next row's sums reuse the workgroup memory
{% endif %}
  }
{% if partials %}

  if (lane_set >= p.sets) { return; }
{% call each_quad(layout) %}
    store_partials(lane_set * (padded(p.width) / 4) + quad, dgamma[turn]);
{% endcall %}
{% endif %}
}
