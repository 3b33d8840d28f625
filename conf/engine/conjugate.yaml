name: conjugate
