nodes:
  target: {model: resnet20}
  aux: {model: resnet20}
temperatures: [1, 4]
