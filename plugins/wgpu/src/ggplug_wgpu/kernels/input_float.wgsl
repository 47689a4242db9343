// Activations for products in float: a run of 32 is eight pieces.

const PIECES = 8u;

alias Input = vec4f;
