// Arithmetic on one row of floats, written for the compiler to vectorise.
#pragma once
#include <math.h>

#include "vectors.h"

typedef enum { RELU, GELU, TANH_GELU, SILU } Activation;

// A NULL weight means no normalisation. A NULL bias means RMSNorm rather than LayerNorm.
typedef struct {
    const float *weight, *bias;
    double epsilon;
} Norm;

INLINE float dot(const float *a, const float *b, int64_t size) {
    Floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        sums += *(const Floats *)(a + i) * *(const Floats *)(b + i);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (; i < size; i++) sum += a[i] * b[i];
    return sum;
}

INLINE void add_scaled(float *restrict to, const float *restrict from, float scale, int64_t size) {
#pragma omp simd
    for (int64_t i = 0; i < size; i++) to[i] += scale * from[i];
}

// e^x to within 2e-7. Clamping x avoids infinity, and subnormal numbers, which are slow.
INLINE float exponential(float x) {
    x = x < -60.0f ? -60.0f : x;
    x = x > 60.0f ? 60.0f : x;
    float doublings = rintf(x * 1.44269504f);
    float rest = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1.0f / 720 + rest / 5040;
    series = 1.0f / 6 + rest * (1.0f / 24 + rest * (1.0f / 120 + rest * series));
    series = 1 + rest * (1 + rest * (0.5f + rest * series));
    union { int32_t bits; float value; } power = {((int32_t)doublings + 127) << 23};
    return series * power.value;
}

// Abramowitz and Stegun's formula 7.1.26 for the error function, which is good to 2e-7.
INLINE float gelu(float x) {
    float t = 1 / (1 + 0.3275911f * 0.70710678f * fabsf(x));
    float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    series = t * (0.254829592f + t * (-0.284496736f + t * series));
    float tail = 0.5f * series * exponential(-0.5f * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}

#define MAP(x, expression)                                   \
    _Pragma("omp simd") for (int64_t i = 0; i < size; i++) { \
        float x = row[i];                                    \
        row[i] = expression;                                 \
    }

static void activate(Activation kind, float *row, int64_t size) {
    if (kind == RELU) MAP(x, x < 0 ? 0 : x)
    if (kind == GELU) MAP(x, gelu(x))
    if (kind == TANH_GELU) MAP(x, x / (1 + exponential(-1.59576912f * x * (1 + 0.044715f * x * x))))
    if (kind == SILU) MAP(x, x / (1 + exponential(-x)))
}

// Works in place, and returns the log-sum-exp of the row.
static float softmax(float *row, int64_t size) {
    float top = -INFINITY, sum = 0;
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < size; i++) top = MAX(row[i], top);
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size; i++) sum += row[i] = exponential(row[i] - top);
    float inverse = 1 / sum;
    MAP(x, x * inverse)
    return top + logf(sum);
}

// Copy a row, optionally subtracting its mean. Returns 1 / (the root mean square of the copy).
static float center(const float *from, float *to, int64_t size, int use_mean, float epsilon) {
    float mean = 0;
    if (use_mean) {
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < size; i++) mean += from[i];
        mean /= size;
    }
#pragma omp simd
    for (int64_t i = 0; i < size; i++) to[i] = from[i] - mean;
    return 1 / sqrtf(dot(to, to, size) / size + epsilon);
}

// `to` may be the same array as `from`.
static void normalize(const Norm *norm, const float *from, float *to, int64_t size) {
    const float *weight = norm->weight;
    float scale = center(from, to, size, norm->bias != NULL, norm->epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) to[i] *= scale * weight[i];
    if (norm->bias) add_scaled(to, norm->bias, 1, size);
}
