"""The planner that runs a graph on the CPU kernels, in fp32 or int16.

It plans once for each input size, number of images and number of threads:

1. `rewriting` changes the graph into one that multiplies less.
2. `weights` chooses how each convolution is computed, and packs its weights for that.
3. `lowering` turns steps into `passes` of kernels, between places in buffers. `gating` adds
   those that skip the cells of a head where no score passes.
4. `chains` joins neighbouring passes, so that a thread takes some rows through all of them.
5. `stages` gives each buffer a place in one arena, and writes the bands that the kernels read.
6. `program` keeps the plans, and runs them.
"""
