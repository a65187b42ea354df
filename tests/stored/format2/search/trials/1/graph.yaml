format: 2
nodes:
  target: {model: tests.parts:tiny}
  aux1: {model: tests.parts:tiny}
target: target
edges:
  - {from: label, to: target}
  - {from: aux1, to: target}
