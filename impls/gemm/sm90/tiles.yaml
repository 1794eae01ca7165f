# The instances of the Hopper mainloop. The fields are those of `GemmTile`, and cost.py picks among them.

# 16-bit types, tf32, int8, and fp8 with relaxed accumulation.
plain:
  # Large and long: the least traffic for each multiply-add.
  - {m: 256, n: 160, multicast: m}
  - {m: 128, n: 256, multicast: n}
  - {m: 256, n: 192, swapped: true, multicast: n}
  - {m: 256, n: 96, swapped: true, multicast: n}

  # Several waves of a short K, where the epilogue must be hidden.
  - {m: 128, n: 192, ping_pong: true, swapped: true, multicast: n}
  - {m: 128, n: 128, ping_pong: true, multicast: m}
  - {m: 128, n: 128, ping_pong: true}
  - {m: 128, n: 96, ping_pong: true, swapped: true, multicast: n}
  - {m: 64, n: 256, ping_pong: true, swapped: true}
  - {m: 64, n: 128, ping_pong: true, swapped: true, multicast: n}
  - {m: 128, n: 64, ping_pong: true}
  - {m: 64, n: 64, ping_pong: true}

  # One wave, sized to fill it.
  - {m: 128, n: 192, swapped: true, multicast: n}
  - {m: 128, n: 128, multicast: m}
  - {m: 128, n: 128, multicast: n}
  - {m: 128, n: 96, swapped: true, multicast: n}
  - {m: 128, n: 96, swapped: true, multicast: m}
  - {m: 128, n: 64, swapped: true, multicast: n}
  - {m: 128, n: 64, swapped: true, multicast: m}

  # Few rows or small images.
  - {m: 64, n: 128, consumers: 1, swapped: true}
  - {m: 64, n: 64, consumers: 1, swapped: true}
  - {m: 64, n: 32, consumers: 1, swapped: true}
  - {m: 64, n: 16, consumers: 1, swapped: true}

  # Few tiles and a long K.
  - {m: 128, n: 128, swapped: true, cluster_split_k: true}
  - {m: 128, n: 64, swapped: true, cluster_split_k: true}
  - {m: 64, n: 64, consumers: 1, swapped: true, cluster_split_k: true}
  - {m: 64, n: 32, consumers: 1, swapped: true, cluster_split_k: true}
  - {m: 64, n: 16, consumers: 1, swapped: true, cluster_split_k: true}

# A matmul of floats also has these, to fill one wave with a few hundred rows and a long K.
mid_sized:
  - {m: 128, n: 48, swapped: true}
  - {m: 64, n: 48, consumers: 1, swapped: true}
  - {m: 64, n: 96, consumers: 1, swapped: true}
  - {m: 128, n: 160, swapped: true, cluster_split_k: true}
  - {m: 128, n: 96, swapped: true, cluster_split_k: true}
  - {m: 128, n: 256, workspace_split_k: true}
  - {m: 128, n: 128, workspace_split_k: true, multicast: m}

# tf32 with an MN-major operand, which must take wgmma's M side.
gathered_rows:
  - {m: 128, n: 256, multicast: n}
  - {m: 256, n: 128, multicast: n}
  - {m: 128, n: 128, multicast: m}
  - {m: 128, n: 128, ping_pong: true}
  - {m: 128, n: 64}
  - {m: 128, n: 64, ping_pong: true}
  - {m: 64, n: 64, consumers: 1}
  - {m: 128, n: 128, cluster_split_k: true}
  - {m: 128, n: 128, workspace_split_k: true}
  - {m: 64, n: 64, consumers: 1, cluster_split_k: true}
gathered_columns:
  - {m: 128, n: 256, swapped: true, multicast: n}
  - {m: 256, n: 128, swapped: true, multicast: n}
  - {m: 128, n: 128, swapped: true, multicast: m}
  - {m: 128, n: 128, swapped: true, ping_pong: true}
  - {m: 128, n: 64, swapped: true}
  - {m: 64, n: 64, consumers: 1, swapped: true}
  - {m: 64, n: 16, consumers: 1, swapped: true}
  - {m: 128, n: 128, swapped: true, cluster_split_k: true}
  - {m: 64, n: 64, consumers: 1, swapped: true, cluster_split_k: true}
  - {m: 64, n: 16, consumers: 1, swapped: true, cluster_split_k: true}
  - {m: 128, n: 128, swapped: true, workspace_split_k: true}

# fp8, whose accumulators are promoted at each k-tile. A server meets every M, so this table is kept short.
promoted:
  - {m: 256, n: 128, multicast: n}
  - {m: 128, n: 128, multicast: n}
  - {m: 128, n: 64, swapped: true, multicast: m}
  - {m: 128, n: 64, swapped: true, cluster_split_k: true}
  - {m: 64, n: 64, consumers: 1, swapped: true}
  - {m: 64, n: 16, consumers: 1, swapped: true}
  - {m: 64, n: 16, consumers: 1, swapped: true, cluster_split_k: true}

# f32 as three components of bf16.
bf16x6:
  - {m: 128, n: 192, multicast: n}
  - {m: 128, n: 192, multicast: m}
  - {m: 128, n: 128, multicast: m}
  - {m: 128, n: 96, swapped: true, multicast: n}
  - {m: 128, n: 64, swapped: true, multicast: n}
  - {m: 64, n: 64, consumers: 1, swapped: true}
  - {m: 128, n: 128, swapped: true, cluster_split_k: true}
  - {m: 64, n: 64, consumers: 1, swapped: true, cluster_split_k: true}

# A gated MLP's first half. The columns' side holds the gate's accumulators and as many of the up projection's.
gated:
  - {m: 128, n: 192, ping_pong: true, multicast: n}
  - {m: 128, n: 128, ping_pong: true, multicast: m}
  - {m: 128, n: 64, ping_pong: true, swapped: true}
  - {m: 128, n: 16, consumers: 1, swapped: true}

# Convolutions also have these, for numbers of channels that the tables above would waste.
narrow:
  - {m: 256, n: 32, ping_pong: true}
  - {m: 256, n: 64, ping_pong: true}
  - {m: 128, n: 32, ping_pong: true}
  - {m: 128, n: 96, ping_pong: true}
  - {m: 128, n: 192, ping_pong: true, multicast: n, takes_bias: false}  # 192 accumulators a thread, along N
  - {m: 128, n: 192, multicast: n}
  - {m: 128, n: 256, swapped: true, multicast: m}

# Convolutions that read a halo tile once for all the taps along W.
halo:
  - {m: 256, n: 32, ping_pong: true, reuses_halo: true}
  - {m: 256, n: 64, ping_pong: true, reuses_halo: true}
  - {m: 128, n: 96, ping_pong: true, reuses_halo: true}
  - {m: 64, n: 256, ping_pong: true, swapped: true, reuses_halo: true}
  - {m: 64, n: 128, ping_pong: true, swapped: true, reuses_halo: true}
  - {m: 128, n: 128, ping_pong: true, swapped: true, reuses_halo: true}
  - {m: 128, n: 256, swapped: true, reuses_halo: true}
  - {m: 128, n: 208, swapped: true, reuses_halo: true}
  - {m: 64, n: 256, consumers: 1, swapped: true, cluster_split_k: true, reuses_halo: true}
  - {m: 64, n: 160, consumers: 1, swapped: true, cluster_split_k: true, reuses_halo: true}
  - {m: 64, n: 144, consumers: 1, swapped: true, cluster_split_k: true, reuses_halo: true}
  - {m: 64, n: 32, consumers: 1, swapped: true, reuses_halo: true}
  - {m: 64, n: 32, consumers: 1, swapped: true, cluster_split_k: true, reuses_halo: true}
halo_bf16x6:
  - {m: 256, n: 32, reuses_halo: true}
  - {m: 256, n: 64, reuses_halo: true}
  - {m: 128, n: 128, reuses_halo: true}
  - {m: 128, n: 192, reuses_halo: true}
  - {m: 128, n: 192, swapped: true, reuses_halo: true}

# A convolution's wgrad: few tiles, and a K of all the pixels.
wgrad:
  - {m: 128, n: 256, multicast: n}
  - {m: 128, n: 192}
  - {m: 128, n: 128, ping_pong: true}
  - {m: 128, n: 128}
  - {m: 128, n: 64}
  - {m: 128, n: 64, swapped: true, multicast: n}
  - {m: 64, n: 64, consumers: 1}
  - {m: 128, n: 128, swapped: true, cluster_split_k: true}
  - {m: 128, n: 64, swapped: true, cluster_split_k: true}
  - {m: 64, n: 64, consumers: 1, swapped: true, cluster_split_k: true}
  - {m: 128, n: 256, workspace_split_k: true}
  - {m: 128, n: 256, workspace_split_k: true, multicast: n}
  - {m: 256, n: 128, workspace_split_k: true}
  - {m: 128, n: 192, workspace_split_k: true}
  - {m: 128, n: 128, workspace_split_k: true}
  - {m: 128, n: 64, workspace_split_k: true}
  - {m: 256, n: 64, workspace_split_k: true}
  - {m: 64, n: 256, consumers: 1, workspace_split_k: true}
  - {m: 64, n: 192, consumers: 1, workspace_split_k: true}
  - {m: 64, n: 64, consumers: 1, workspace_split_k: true}
  - {m: 384, n: 32, swapped: true, workspace_split_k: true}
  - {m: 256, n: 96, swapped: true, workspace_split_k: true}
  - {m: 256, n: 192, swapped: true, workspace_split_k: true}
wgrad_bf16x6:
  - {m: 128, n: 128}
  - {m: 64, n: 64, consumers: 1}
  - {m: 128, n: 192, workspace_split_k: true}
  - {m: 128, n: 128, workspace_split_k: true}
  - {m: 64, n: 192, consumers: 1, workspace_split_k: true}
  - {m: 64, n: 64, consumers: 1, workspace_split_k: true}

# Groups that divide the rows. On wgmma's N side a tile shrinks to the rows that it has, so those take that side.
grouped:
  - {m: 256, n: 160, swapped: true}
  - {m: 256, n: 160, swapped: true, multicast: m}
  - {m: 128, n: 256, swapped: true, multicast: n}
  - {m: 128, n: 96, ping_pong: true, swapped: true}
  - {m: 64, n: 32, consumers: 1, swapped: true}
grouped_promoted:
  - {m: 256, n: 96, swapped: true}
  - {m: 128, n: 192, swapped: true, multicast: n}
  - {m: 128, n: 128, multicast: m}  # for block scales, which are too many registers along a wide N
  - {m: 128, n: 64, swapped: true}
  - {m: 64, n: 32, consumers: 1, swapped: true}

# The gate and up projections of a mixture of experts, whose rows are gathered, and so cannot be multicast.
grouped_gated:
  - {m: 256, n: 160, swapped: true, multicast: m}
  - {m: 256, n: 192, swapped: true}
  - {m: 128, n: 32, ping_pong: true, swapped: true}

# Groups that divide K.
grouped_k:
  - {m: 128, n: 256, multicast: n}
  - {m: 128, n: 192, ping_pong: true, swapped: true, multicast: n}
  - {m: 128, n: 128, ping_pong: true, multicast: m}
  - {m: 64, n: 64, ping_pong: true}
