// Single-head self-attention over 512 positions of width 256, in StableHLO.
module @attention_block {
  util.global private @query.weight : tensor<256x256xf32>
  util.global private @value.weight : tensor<256x256xf32>
  func.func @main(%x: tensor<512x256xf32>) -> tensor<512x256xf32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %wq = util.global.load @query.weight : tensor<256x256xf32>
    %wv = util.global.load @value.weight : tensor<256x256xf32>
    %q = stablehlo.dot %x, %wq : (tensor<512x256xf32>, tensor<256x256xf32>) -> tensor<512x256xf32>
    %scores = stablehlo.dot_general %q, %x, contracting_dims = [1] x [1]
        : (tensor<512x256xf32>, tensor<512x256xf32>) -> tensor<512x512xf32>
    %exp = stablehlo.exponential %scores : tensor<512x512xf32>
    %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [1]
        : (tensor<512x512xf32>, tensor<f32>) -> tensor<512xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<512xf32>) -> tensor<512x512xf32>
    %weights = stablehlo.divide %exp, %sums : tensor<512x512xf32>
    %v = stablehlo.dot %x, %wv : (tensor<512x256xf32>, tensor<256x256xf32>) -> tensor<512x256xf32>
    %out = stablehlo.dot %weights, %v : (tensor<512x512xf32>, tensor<512x256xf32>) -> tensor<512x256xf32>
    return %out : tensor<512x256xf32>
  }
}
