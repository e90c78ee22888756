/* The kernels in plain C. They are never shipped: the tests hold each vector kernel to them. */
#include <math.h>

#include "steps.h"

const Count panel = 16, largest_weight = 127;

void normalise(const Step *step, const float *in, float *out) {
    Count width = step->in.width;
    double mean = 0, variance = 0;
    for (Count i = 0; i < width; i++) mean += in[i] / (double)width;
    for (Count i = 0; i < width; i++) variance += pow(in[i] - mean, 2) / (double)width;
    for (Count i = 0; i < width; i++) {
        double standard = (in[i] - mean) / sqrt(variance + step->epsilon);
        out[i] = (float)(standard * step->gain[i] + step->bias[i]);
    }
}

void quantise(const Step *step, const float *in, float *out) {
    float largest = 0;
    for (Count i = 0; i < step->in.width; i++)
        largest = fmaxf(largest, fabsf(in[i] * step->usual[i]));
    float scale = fmaxf(largest / (float)(255 - step->zero), step->least_scale);
    uint8_t *bytes = (uint8_t *)(out + BYTES_AT);
    for (Count i = 0; i < step->in.width; i++)
        bytes[i] = (uint8_t)(lrint((double)in[i] * step->usual[i] * (1 / scale)) + step->zero);
    for (Count i = 0; i < step->exact; i++) out[i] = in[step->outliers[i]];
    out[SCALE_AT] = scale;
}

static double activated(double x, Count activation) {
    switch (activation) {
    case GELU: return x * erfc(-x / sqrt(2)) / 2;
    case GELU_TANH: return x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))) / 2;
    case RELU: return fmax(x, 0);
    case TANH: return tanh(x);
    default: return x;
    }
}

void linear(const Step *step, Count first_output, Count rows, const float *in, const float *skip,
            float *out) {
    for (Count row = 0; row < rows; row++) {
        const float *x = in + row * step->in.stride;
        for (Count n = 0; n < smaller(panel, step->out.width - first_output); n++) {
            Count output = first_output + n, whole = 0;
            for (Count i = 0; i < 4 * step->fours; i++) {
                Count place = 4 * (first_output * step->fours + i / 4 * panel + n) + i % 4;
                whole += (((const uint8_t *)(x + BYTES_AT))[i] - step->zero) * step->weights[place];
            }
            double sum = step->bias[output];
            if (step->fours) sum += (double)whole * x[SCALE_AT] * step->scales[output];
            for (Count i = 0; i < step->exact; i++)
                sum +=
                    (double)x[i] * step->exact_weights[first_output * step->exact + i * panel + n];
            sum = activated(sum, step->activation);
            if (skip) sum += skip[row * step->other.stride + output];
            out[row * step->out.stride + output] = (float)sum;
        }
    }
}

void attend(const Step *step, Count query_count, const float *queries, Count key_count,
            const float *keys, float *out, float *scores) {
    Count size = step->out.width / step->heads, stride = step->other.stride;
    const float *values = keys + step->out.width;
    for (Count query = 0; query < query_count; query++) {
        float highest = -INFINITY;
        for (Count key = 0; key < key_count; key++) {
            double sum = 0;
            for (Count i = 0; i < size; i++)
                sum += (double)queries[query * step->in.stride + i] * keys[key * stride + i];
            scores[key] = (float)(sum / sqrt((double)size));
            highest = fmaxf(highest, scores[key]);
        }
        for (Count i = 0; i < size; i++) {
            double sum = 0, total = 0;
            for (Count key = 0; key < key_count; key++) {
                total += exp(scores[key] - highest);
                sum += exp(scores[key] - highest) * values[key * stride + i];
            }
            out[query * step->out.stride + i] = (float)(sum / total);
        }
    }
}
