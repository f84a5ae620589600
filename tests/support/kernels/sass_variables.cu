// One of each kind of module-scope variable, and read-only objects that must not be listed.
struct Empty {};
namespace thrust {
static __device__ Empty tag;
__device__ int calls;
}  // namespace thrust
namespace mine {
__device__ bool ready;
}
struct Base {
  virtual __device__ int value() { return 1; }
};
struct Derived : Base {
  __device__ int value() override { return 2; }
};

__device__ int counter;
__device__ bool flag;
__device__ float table[2][3] = {1, 2};
__managed__ double managed[4];
__constant__ int coefficients[8];

extern "C" __global__ void touch(int *words, double *reals, Base **objects) {
  static int launches;
  __shared__ int staged[32];
  staged[threadIdx.x] = launches++ + thrust::calls++;
  printf("tag at %p", &thrust::tag);
  __syncthreads();
  words[0] = staged[words[1]] + counter + flag + mine::ready + table[words[2]][1]++ + managed[0] +
             coefficients[words[3]];
  reals[0] = sin(reals[1]);
  objects[0] = words[4] ? new Derived : new Base;
}
