{% from "ops/rows.wgsl" import each_quad, across_lanes %}
// A summary of some logits: their maximum, the sum of exp(logit - maximum), and their plain sum.
fn merge(a: vec3f, b: vec3f) -> vec3f {
  let peak = max(a.x, b.x);
  return vec3f(peak, a.y * exp(a.x - peak) + b.y * exp(b.x - peak), a.z + b.z);
}
{{ across_lanes(layout, "merge_lanes", "vec3f", "merge(a, b)") }}

// The summary of a row of x, in one pass over it.
fn summarize(base: u32, lane: u32, thread: u32) -> vec3f {
  var summary = vec3f(LOWEST, 0, 0);
{% call each_quad(layout) %}
    let logits = load_x(base + quad);
    let real = within(quad, p.width);
    let peak = max(summary.x, largest(select(vec4f(LOWEST), logits, real)));
    let added = total(select(vec4f(), exp(logits - peak), real));
    summary = vec3f(peak, summary.y * exp(summary.x - peak) + added, summary.z + total(logits));
{% endcall %}
  return merge_lanes(summary, thread);
}
