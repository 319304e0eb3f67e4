{% from "ops/rows.wgsl" import across_lanes %}
{{ across_lanes(layout, "sum_all", "f32", "a + b") }}

fn compute(group: u32, thread: u32) {
  let unscale = 1 / element_loss_scale(0);
  var sum = vec4f();
  for (var first = 4 * group; first < p.chunks; first += 4 * p.groups) {
{% for i in range(4) %}
    let g{{ i }} = load_flat(min(first + {{ i }}, p.chunks - 1) * THREADS + thread) * unscale;
    sum += select(vec4f(), g{{ i }} * g{{ i }}, first + {{ i }} < p.chunks);
{% endfor %}
  }
  let partial = sum_all(total(sum), thread);
  if (thread == 0) { squares[group] = partial; }
}
