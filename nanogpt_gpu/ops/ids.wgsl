// Kernels cannot raise, so an id out of range is left in `fault` for the next read-back to report.
fn check_id(id: i32, limit: u32) -> bool {
  let valid = u32(id) < limit;
  if (!valid) { store_fault(0, vec4i(1, id, i32(limit), 0)); }
  return valid;
}
