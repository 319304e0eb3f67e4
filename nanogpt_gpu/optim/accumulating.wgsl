fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if (i < p.octets) { store_sum(i, load_sum(i) + load_part(i)); }
}
