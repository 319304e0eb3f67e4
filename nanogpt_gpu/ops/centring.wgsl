{% from "ops/rows.wgsl" import each_quad, across_lanes %}
{% if centre %}
{{ across_lanes(layout, "sum_for_mean", "f32", "a + b") }}

fn row_mean(base: u32, lane: u32, thread: u32) -> f32 {
  var sum = vec4f();
{% call each_quad(layout) %}
    sum += load_x(base + quad);
{% endcall %}
  return sum_for_mean(total(sum), thread) / f32(p.width);
}

fn less(v: vec4f, mean: f32, quad: u32) -> vec4f { return select(vec4f(), v - mean, within(quad, p.width)); }
{% else %}
fn row_mean(base: u32, lane: u32, thread: u32) -> f32 { return 0; }
fn less(v: vec4f, mean: f32, quad: u32) -> vec4f { return v; }
{% endif %}

fn gain(quad: u32) -> vec4f { return {{ "p.offset + load_gamma(quad)" if gamma else "vec4f(1)" }}; }
