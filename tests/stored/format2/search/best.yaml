format: 2
nodes:
  target: {model: tests.parts:tiny}
target: target
edges:
  - {from: label, to: target}
