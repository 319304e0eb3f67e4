// Leaves the Nesterov direction in place of the gradient, with each chunk's sum of squares.
{% from "ops/rows.wgsl" import across_lanes %}
{{ across_lanes(layout, "sum_all", "f32", "a + b") }}

fn compute(group: u32, thread: u32) {
  let factor = load_orders(0).x;
  let i = group * THREADS + thread;
  var direction = vec4f();
  if (factor != 0) {
    let g = load_gradients(i) * factor;
    let momentum = mix(g, load_momentum(i), p.momentum);
    direction = mix(g, momentum, p.momentum);
    store_momentum(i, momentum);
  }
  store_gradients(i, direction);
  let sum = sum_all(dot(direction, direction), thread);
  if (thread == 0) { squares[group] = sum; }
}
