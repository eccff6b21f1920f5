// Arithmetic on one row of floats.
#pragma once
#include <math.h>

#include "vectors.h"

// A staged input: a float, or several quantised values.
typedef union {
    float real;
    int32_t group;
} Word;

INLINE float dot(const float *a, const float *b, int64_t size) {
    Floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        sums += *(const Floats *)(a + i) * *(const Floats *)(b + i);
    float sum = sum_of_lanes(sums);
    for (; i < size; i++) sum += a[i] * b[i];
    return sum;
}

// It is never 0, so that it can be divided by, and it is NaN if any value is. Magnitudes have the
// order of their bits, with NaN above infinity.
INLINE float largest_magnitude(const float *row, int64_t size) {
    Word top = {1e-30f};
    int32_t bits = top.group;
#pragma omp simd reduction(max : bits)
    for (int64_t i = 0; i < size; i++) {
        int32_t own = ((const int32_t *)row)[i] & INT32_MAX;
        bits = MAX(own, bits);
    }
    top.group = bits;
    return top.real;
}

// NaNs are left out. `size` is a multiple of LANES.
INLINE float maximum(const float *row, int64_t size) {
    Floats tops = broadcast(-INFINITY);
    for (int64_t i = 0; i < size; i += LANES) tops = greater(*(const Floats *)(row + i), tops);
    return max_of_lanes(tops);
}

INLINE void add_scaled(float *restrict to, const float *restrict from, float scale, int64_t size) {
#pragma omp simd
    for (int64_t i = 0; i < size; i++) to[i] += scale * from[i];
}

INLINE Floats where(Ints mask, Floats chosen, Floats otherwise) {
    return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)otherwise));
}

// e^x to within 2e-7. Clamping x avoids infinity, and subnormal numbers, which are slow.
INLINE Floats exponentials(Floats x) {
    x = lesser(broadcast(60), greater(broadcast(-60), x));
    Ints whole = nearest_ints(x * 1.44269504f);
    Floats doublings = __builtin_convertvector(whole, Floats);
    Floats rest = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = 1.0f / 720 + rest * (1.0f / 5040);
    series = 1.0f / 6 + rest * (1.0f / 24 + rest * (1.0f / 120 + rest * series));
    series = 1 + rest * (1 + rest * (0.5f + rest * series));
    return series * (Floats)((whole + 127) << 23);
}

// Abramowitz and Stegun's formula 7.1.26 for the error function, which is good to 2e-7.
INLINE Floats gelu(Floats x) {
    Floats t = 1 / (1 + 0.3275911f * 0.70710678f * (Floats)((Ints)x & INT32_MAX));
    Floats series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    series = t * (0.254829592f + t * (-0.284496736f + t * series));
    Floats tail = 0.5f * series * exponentials(-0.5f * x * x);
    return x * where(x < 0, tail, 1 - tail);
}

INLINE Floats activated(Activation kind, Floats x) {
    if (kind == RELU) return greater(broadcast(0), x);
    if (kind == GELU) return gelu(x);
    if (kind == SILU) return x / (1 + exponentials(-x));
    return x / (1 + exponentials(-1.59576912f * x * (1 + 0.044715f * x * x)));
}

INLINE void activate_as(Activation kind, float *row, int64_t size) {
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        *(Floats *)(row + i) = activated(kind, *(Floats *)(row + i));
    for (; i < size; i++) row[i] = activated(kind, broadcast(row[i]))[0];
}

static void activate(Activation kind, float *row, int64_t size) {
    // A constant takes the choice out of the loop, for the two kinds that most models have.
    if (kind == RELU) activate_as(RELU, row, size);
    else if (kind == GELU) activate_as(GELU, row, size);
    else activate_as(kind, row, size);
}

// The sum of e^(x - top), whose terms also go to `terms` unless that is NULL. `size` is a multiple
// of LANES.
INLINE float sum_of_exponentials(const float *row, int64_t size, float top, float *terms) {
    Floats sums = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        Floats own = exponentials(*(const Floats *)(row + i) - top);
        if (terms) *(Floats *)(terms + i) = own;
        sums += own;
    }
    return sum_of_lanes(sums);
}

// The softmax of a row whose maximum is `top`, in place. Returns the sum that it divided by.
INLINE float normalize_exponentials(float *row, int64_t size, float top) {
    float sum = sum_of_exponentials(row, size, top, row);
    for (int64_t i = 0; i < size; i += LANES) *(Floats *)(row + i) *= 1 / sum;
    return sum;
}

// Works in place, and returns the log-sum-exp. The row must have room for a whole last vector.
INLINE float softmax(float *row, int64_t count) {
    int64_t size = ROUND_UP(count, LANES);
    for (int64_t i = count; i < size; i++) row[i] = -INFINITY;
    float top = maximum(row, size);
    return top + logf(normalize_exponentials(row, size, top));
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

static Outcome check_norm(const Norm *norm, int64_t size) {
    REQUIRE(norm->weight.length >= size && ABSENT_OR_HOLDS(norm->bias, size));
    return SUCCESS;
}

// `to` may be the same array as `from`.
static void normalize(const Norm *norm, const float *from, float *to, int64_t size) {
    const float *weight = norm->weight.data;
    float scale = center(from, to, size, norm->bias.data != NULL, norm->epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) to[i] *= scale * weight[i];
    if (norm->bias.data) add_scaled(to, norm->bias.data, 1, size);
}
