nodes:
  target: {model: resnet8}
  aux: {model: resnet8}
temperatures: [1, 4]
