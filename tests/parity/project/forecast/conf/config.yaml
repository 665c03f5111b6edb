data: orders.csv
rate: 9
least: ${twice:1}
currency: ${oc.env:CURRENCY,EUR}
job: ${hydra:job.name}
hydra:
  job:
    chdir: true
