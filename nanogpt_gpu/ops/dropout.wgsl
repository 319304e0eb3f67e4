{% include "ops/mask.wgsl" %}

fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if (i < p.octets) { store_y(i, drop_octet(load_x(i), mask_key(), i)); }
}
