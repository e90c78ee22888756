/* The steps of a forward pass, and the kernels that compute them. library.py mirrors the types. */
#pragma once
#include <stdint.h>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

typedef int64_t Count;

enum Kind { EMBED, NORM, QUANTISE, LINEAR, ATTEND, AVERAGE, TAKE, EMIT };
enum Activation { IDENTITY, GELU, GELU_TANH, RELU, TANH };

/* A quantised row, counted in floats: its exact channels, its scale, and then its bytes. */
enum { SCALE_AT = 15, BYTES_AT = 16 };

/* Rows of floats within the scratch memory. */
typedef struct {
    Count start, stride, width;
} Buffer;

typedef struct {
    Count kind;
    Count pruned; /* whether `out` has only the rows that the heads read, and not every token */
    Buffer in, out;
    Buffer other; /* the skip connection, if it has a width; for ATTEND, the keys and the values */

    /* EMBED */
    const float *words, *positions, *segments;
    /* NORM, and the bias of LINEAR */
    const float *gain, *bias;
    float epsilon;
    /* QUANTISE, and for LINEAR how many channels are exact and which byte stands for 0 */
    const float *usual; /* 0 for an exact channel, and 1 for the others */
    const int32_t *outliers;
    Count exact, zero;
    float least_scale;
    /* LINEAR */
    Count fours;                /* of int8 inputs */
    const int8_t *weights;      /* [panels][fours][panel][4] */
    const float *exact_weights; /* [panels][exact][panel] */
    const float *scales;
    const int32_t *sums; /* of each output's int8 weights */
    Count activation;
    /* ATTEND, and 1 for AVERAGE */
    Count heads;
    /* TAKE */
    float share;
    Count rows_are_tokens; /* whether `in` has every token */
    /* EMIT */
    Count output;
} Step;

EXPORTED extern const Count panel;          /* outputs whose weights lie side by side */
EXPORTED extern const Count largest_weight; /* with which no sum can saturate */

void normalise(const Step *step, const float *in, float *out);
void quantise(const Step *step, const float *in, float *out);
/* One panel of outputs, for every row. `skip` may be NULL. */
void linear(const Step *step, Count first_output, Count rows, const float *in, const float *skip,
            float *out);
/* One head of one sequence. `work` has room for 16 floats for each key and each channel. */
void attend(const Step *step, Count query_count, const float *queries, Count key_count,
            const float *keys, float *out, float *work);

static inline Count smaller(Count a, Count b) { return a < b ? a : b; }
