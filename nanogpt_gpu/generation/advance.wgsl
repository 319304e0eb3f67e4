fn compute(group: u32, thread: u32) {
  let slot = u32(seed[1]) % p.ring;
  for (var row = thread; row < p.batch; row += THREADS) {
    last[row * padded(1)] = max(0, drawn[row * padded(1)]);  // the host finds a failed draw in `recent`
    recent[row * padded(p.ring) + slot] = drawn[row * padded(1)];
  }
  storageBarrier();  // every thread has read the count
  if (thread == 0) {
    past_len[0] += i32(p.fed);
    seed[1] += 1;
  }
}
