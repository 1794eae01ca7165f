version: 1
devices: {}
costs:
  sm_75 emulated on the host, 32 lanes:
  - table: gemm/mma/costs.yaml
    row: sync_staged
    revision: 0a1b2c3d
    constants: {multiply: 980.0, l2: 17.2, launch: 4100.0}
