/* A stand-in for an integer NPU: an external TFLite delegate that takes only int8 convolutions without groups.
 * Like Mesa's Teflon, it reads dilations only from version 2. With the option "broken", it writes zeros. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* TFLite's C interface, as far as it is used here. Of a struct that TFLite allocates singly, the start is enough. */
enum { CONV_2D = 3, INT8 = 9, SAME = 1, RELU = 1 };
typedef struct { int size, at[]; } Ints;
typedef struct { int size; float at[]; } Floats;
typedef struct { Floats *scales; } Affine;
typedef struct {
    int type; void *data; Ints *dims; float scale; int32_t zero_point; int allocation_type; size_t bytes;
    void *allocation, *name, *delegate; int handle; bool stale, variable;
    struct { int type; Affine *affine; } quantization; void *sparsity, *signature;
} Tensor;
typedef struct { int padding, stride_x, stride_y, activation, dilation_x, dilation_y; } Options;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; void *state; Options *options; } Node;
typedef struct Context Context;
typedef struct {
    void *(*init)(Context *, const char *, size_t); void (*free)(Context *, void *);
    int (*prepare)(Context *, Node *); int (*invoke)(Context *, Node *); void *profiling;
    int32_t code; const char *name; int version; void *external, *async; uint64_t in_place;
} Registration;
typedef struct Delegate {
    void *data; int (*prepare)(Context *, struct Delegate *); void *copy_from, *copy_to, *free_handle;
    int64_t flags; void *builder;
} Delegate;
typedef struct { Delegate *delegate; Ints *nodes; } Subset;
struct Context {
    size_t count; int (*plan)(Context *, Ints **); Tensor *tensors; void *self, *resize, *report, *add_tensors;
    int (*node)(Context *, int, Node **, Registration **); int (*replace)(Context *, Registration, Ints *, Delegate *);
};

typedef struct { int input, filter, bias, output; Options options; bool broken; } Convolution;

int convolutions_run; /* For the tests to read. */

static void *init(Context *context, const char *given, size_t length) {
    const Subset *subset = (const Subset *)given;
    Node *node;
    Registration *kind;
    context->node(context, subset->nodes->at[0], &node, &kind);
    const int *in = node->inputs->at;
    Convolution *made = malloc(sizeof *made);
    *made = (Convolution){in[0], in[1], in[2], node->outputs->at[0], *node->options, subset->delegate->data != NULL};
    if (kind->version < 2) made->options.dilation_x = made->options.dilation_y = 1;
    return made;
}

static void release(Context *context, void *state) { free(state); }

static int lead(const Options *options, int size, int results, int taps, int stride, int dilation) {
    const int total = (results - 1) * stride + (taps - 1) * dilation + 1 - size;
    return options->padding == SAME && total > 0 ? total / 2 : 0;
}

static int invoke(Context *context, Node *node) {
    const Convolution *c = node->state;
    const Options *o = &c->options;
    const Tensor *x = context->tensors + c->input, *w = context->tensors + c->filter, *y = context->tensors + c->output;
    const int *in = x->dims->at, *taps = w->dims->at, *out = y->dims->at;
    const int top = lead(o, in[1], out[1], taps[1], o->stride_y, o->dilation_y);
    const int left = lead(o, in[2], out[2], taps[2], o->stride_x, o->dilation_x);
    const Floats *scales = w->quantization.affine->scales;
    for (int at = 0; at < (int)y->bytes; at++) {
        const int feature = at % out[3], pixel = at / out[3], image = pixel / out[2] / out[1], each = taps[1] * taps[2];
        int32_t sum = ((int32_t *)context->tensors[c->bias].data)[feature];
        for (int tap = 0; tap < each; tap++) {
            const int row = pixel / out[2] % out[1] * o->stride_y + tap / taps[2] * o->dilation_y - top;
            const int column = pixel % out[2] * o->stride_x + tap % taps[2] * o->dilation_x - left;
            if (row < 0 || row >= in[1] || column < 0 || column >= in[2]) continue;
            const int8_t *seen = (int8_t *)x->data + ((image * in[1] + row) * in[2] + column) * in[3];
            const int8_t *weights = (int8_t *)w->data + (feature * each + tap) * in[3];
            for (int channel = 0; channel < in[3]; channel++) sum += (seen[channel] - x->zero_point) * weights[channel];
        }
        const double steps = rint((double)sum * x->scale * scales->at[scales->size > 1 ? feature : 0] / y->scale);
        const double result = fmax(steps + y->zero_point, o->activation == RELU ? y->zero_point : -128);
        ((int8_t *)y->data)[at] = c->broken ? 0 : (int8_t)fmin(result, 127);
    }
    convolutions_run++;
    return 0;
}

/* Each convolution becomes a kernel of its own, so that TFLite holds the tensors between them. */
static int prepare(Context *context, Delegate *delegate) {
    Ints *plan, *one = malloc(sizeof(Ints) + sizeof(int));
    context->plan(context, &plan);
    int count = plan->size, indices[count], status = 0;
    memcpy(indices, plan->at, sizeof indices);
    for (int i = 0; i < count && status == 0; i++) {
        Node *node;
        Registration *kind;
        context->node(context, indices[i], &node, &kind);
        if (kind->code != CONV_2D || node->options->activation > RELU) continue;
        const Tensor *x = context->tensors + node->inputs->at[0], *w = context->tensors + node->inputs->at[1];
        if (x->type != INT8 || x->dims->at[3] != w->dims->at[3]) continue;
        one->size = 1, one->at[0] = indices[i];
        const Registration kernel = {.init = init, .free = release, .invoke = invoke, .name = "int8 NPU", .version = 1};
        status = context->replace(context, kernel, one, delegate);
    }
    free(one);
    return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    Delegate *delegate = calloc(1, sizeof *delegate);
    delegate->prepare = prepare;
    delegate->data = count && strcmp(keys[0], "broken") == 0 ? delegate : NULL;
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
