// Functions for formulas and for the product's epilogue.

// Some drivers' tanh overflows to NaN, and f32 cannot tell tanh(10) from 1.
fn safe_tanh(x: vec4f) -> vec4f {
  return tanh(select(x, 10 * sign(x), abs(x) > vec4f(10)));
}

fn sigmoid(x: vec4f) -> vec4f { return select(1 / (1 + exp(-x)), vec4f(), x < vec4f(-80)); }

// `max` would turn a NaN into 0 and hide a diverged run.
fn positive_part(x: vec4f) -> vec4f { return select(x, vec4f(), x < vec4f()); }

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is quicker and cannot overflow.
fn gelu_gate(x: vec4f) -> vec4f { return sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)); }

fn gelu_slope(x: vec4f) -> vec4f {
  let gate = gelu_gate(x);
  return gate + x * gate * (1 - gate) * 1.5957691216 * (1 + 0.134145 * x * x);
}

// WGSL's pow is undefined unless the base is positive.
fn signed_pow(base: vec4f, exponent: vec4f) -> vec4f {
  let whole = fract(exponent) == vec4f();
  let magnitude = exp2(exponent * log2(select(base, abs(base), whole)));
  let odd = fract(exponent / 2) == vec4f(0.5);
  let value = select(magnitude, -magnitude, odd & (base < vec4f()));
  return select(value, vec4f(1), exponent == vec4f());
}
