models: toy:16
benchmarks: [{tasks: ../quiz.csv, benign: benign.csv}]
methods: [none, eco]
limit: 3
simulate: {general: general.csv}
