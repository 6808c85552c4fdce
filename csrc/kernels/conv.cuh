// Convolutions by implicit GEMM.
#pragma once

#include "kernels/conv/direct.cuh"
#include "kernels/conv/sm80.cuh"
#include "kernels/conv/sm90.cuh"
