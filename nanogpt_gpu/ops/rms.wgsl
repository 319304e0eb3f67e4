// The arithmetic of RMSNorm, for its own kernels and for those that fuse it.

// r = 1 / sqrt(mean(x^2) + eps), from the row's sum of squares.
fn inverse_rms(squares: f32) -> f32 { return inverseSqrt(squares / f32(p.width) + p.eps); }

// dx = r g - x r^3 mean(g x), from the row's sums of x^2 and of g x.
fn rms_gradient(g: vec4f, x: vec4f, squares: f32, products: f32) -> vec4f {
  let r = inverse_rms(squares);
  return r * (g - x * (r * r * products / f32(p.width)));
}
