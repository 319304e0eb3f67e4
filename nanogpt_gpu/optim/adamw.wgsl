{% include "optim/descend.wgsl" %}

fn compute(group: u32, thread: u32) {
  let orders = load_orders(0);  // see Control.orders
  if (orders.x == 0) { return; }
  let i = group * THREADS + thread;
  let g = load_gradients(i) * orders.x;
  let mean = load_mean(i) + p.forget1 * (g - load_mean(i));
  let square = load_square(i) + p.forget2 * (g * g - load_square(i));
  descend(i, mean / orders.z / (sqrt(square / orders.w) + p.eps));
  store_mean(i, mean);
  store_square(i, square);
}
