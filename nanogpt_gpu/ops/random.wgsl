// Counter-based random numbers, from the uniform `seed` and p.site. dropout.py holds their NumPy twin.
const GOLDEN = 0x9e3779b9u;

fn mix_bits(value: u32) -> u32 {
  var x = (value ^ (value >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

fn random_key() -> u32 { return mix_bits(mix_bits(mix_bits(u32(seed.x) + GOLDEN) + u32(seed.y)) + p.site); }
fn random_bits(key: u32, index: u32) -> u32 { return mix_bits(index * GOLDEN + key); }
