/* ggplug's C interface, version 1. A library exports `ggplug_backend`, and needs no Python.
 *
 * Every struct starts with its size. Later releases only add fields at the end, so a library that
 * was built with this header keeps loading. GGPLUG_VERSION changes only if a meaning does.
 *
 * Core calls one device from one thread at a time, though not always the same one. A function that
 * can fail returns a status, and writes its cause to `message`.
 */
#ifndef GGPLUG_H
#define GGPLUG_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GGPLUG_VERSION 1
#define GGPLUG_MESSAGE_BYTES 512

#ifdef _WIN32
#define GGPLUG_EXPORT __declspec(dllexport)
#else
#define GGPLUG_EXPORT __attribute__((visibility("default")))
#endif

enum { GGPLUG_OK, GGPLUG_FAILED, GGPLUG_OUT_OF_MEMORY, GGPLUG_DEVICE_LOST, GGPLUG_UNAVAILABLE };
/* `auto` picks a GPU, else a CPU, and never the others. */
enum { GGPLUG_GPU, GGPLUG_CPU, GGPLUG_SOFTWARE, GGPLUG_REMOTE };
/* The coarsest form that a node's activations take. The suite's tolerances follow from it. */
enum {
    GGPLUG_REFUSED = -1,
    GGPLUG_PRECISION_F32,
    GGPLUG_PRECISION_TF32,
    GGPLUG_PRECISION_F16,
    GGPLUG_PRECISION_BF16,
    GGPLUG_PRECISION_INT8
};

/* Rows with no gaps between them, from `offset` bytes into a buffer.
 *
 * A tensor is F32 or I32, and `rows` is its capacity. A weight matrix has a row for each output,
 * and a stack of experts has `rows` for each of its `count`. A weight vector is one row of F32. */
typedef struct {
    uint32_t struct_size;
    int32_t type; /* GGUF's number, as in ggplug_blocks.h */
    void *buffer; /* NULL in `supports` and `workspace` */
    uint64_t offset;
    int64_t count, rows, width, row_bytes;
    int32_t extent; /* A tensor's index in `ggplug_step.live`; -1 for any other operand */
} ggplug_view;

/* Slot s of page p is row p * page_size + s of both. A row has its heads side by side. */
typedef struct {
    uint32_t struct_size;
    int32_t page_size, heads, key_size, value_size;
    const ggplug_view *keys, *values;
} ggplug_cache;

/* An op that the library knows. Core offers no node that sets an argument which is not listed. */
typedef struct {
    uint32_t struct_size;
    const char *op;
    const char *arguments; /* Their names, with spaces between */
    const void *data;      /* The library's own, such as the op's kernel */
} ggplug_claim;

#define GGPLUG_CLAIM(op, arguments, data)                                                          \
    {sizeof(ggplug_claim), op, arguments, (const void *)(data)}

typedef struct {
    uint32_t struct_size;
    int32_t extent; /* The live count of its results, or else of its first tensor */
    const char *name;
    const ggplug_claim *claim;
    const void *arguments; /* The op's struct in ggplug_ops.h */
    int32_t output_count;
    const ggplug_view *const *outputs;
    const ggplug_view *workspace;
} ggplug_node;

/* Nodes that run in order. It and all that it points to stay valid until `release`.
 *
 * A node's inputs, outputs and workspace never overlap, but a later node may reuse their places. */
typedef struct {
    uint32_t struct_size;
    int32_t node_count, input_count, output_count;
    const ggplug_node *const *nodes;
    const ggplug_view *const *inputs, *const *outputs;
    int64_t context; /* Attention reads no position from this on */
} ggplug_part;

/* Each array holds the live rows of its tensor, which may be none. Rows past them touch no cache.
 */
typedef struct {
    uint32_t struct_size;
    const int32_t *live;
    const void *const *inputs; /* In the part's order. They are gone once `run` returns. */
    void *const *outputs;      /* NULL for one that is not wanted */
    double *seconds;           /* Unless NULL, it may be given the time that each node took. */
} ggplug_step;

typedef struct {
    uint32_t struct_size;
    int32_t kind;
    char description[128];
    uint64_t total_bytes, free_bytes; /* Both stay 0 for a device that uses the host's memory. */
    uint64_t max_buffer_bytes;        /* 0 is no limit. */
    int32_t alignment;                /* Of every tensor's offset. It starts as 64. */
} ggplug_device_info;

typedef struct {
    uint32_t struct_size, version;
    const ggplug_claim *claims;
    int32_t claim_count;

    /* GGPLUG_UNAVAILABLE past the last device. `options` is the user's text, or empty. */
    int32_t (*describe)(int32_t index, const char *options, ggplug_device_info *info,
                        char *message);
    int32_t (*open)(int32_t index, const char *options, void **device, char *message);
    void (*close)(void *device);

    /* A precision, or GGPLUG_REFUSED with the reason. Accept types and activations from a list. */
    int32_t (*supports)(void *device, const ggplug_node *node, char *message);

    int32_t (*new_buffer)(void *device, uint64_t nbytes, void **buffer, char *message);
    /* It must wait for runs that still use the buffer. */
    void (*free_buffer)(void *device, void *buffer);
    /* For weights. The data is gone once it returns. */
    int32_t (*write)(void *device, void *buffer, uint64_t offset, const void *data, uint64_t nbytes,
                     char *message);

    int32_t (*compile)(void *device, const ggplug_part *part, void **program, char *message);
    /* One step, after all earlier ones. It returns when the wanted outputs are written. */
    int32_t (*run)(void *device, void *program, const ggplug_step *step, char *message);
    void (*release)(void *device, void *program);

    /* May be NULL. The scratch bytes that a node needs, at the capacity that its views have. */
    uint64_t (*workspace)(void *device, const ggplug_node *node);
} ggplug_table;

/* Every command may call this, so it loads no driver. */
GGPLUG_EXPORT const ggplug_table *ggplug_backend(void);

#ifdef __cplusplus
}
#endif

#include "ggplug_ops.h"

#endif
