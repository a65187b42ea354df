format: 2
nodes:
  student: {model: tests.parts:tiny}
  teacher: {model: tests.parts:tiny}
target: student
edges:
  - {from: label, to: student}
  - {from: teacher, to: student, temperature: 4.0, weight: 1.0}
