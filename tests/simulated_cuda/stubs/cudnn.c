/* What the provider must hear from cuDNN to set up a recurrent op. Each weight has one element.
 * prepare.py appends every other function that the provider needs. */
#include <stddef.h>

enum { SPACE = 256 };

int cudnnDropoutGetStatesSize(void *handle, size_t *size) { *size = SPACE; return 0; }
int cudnnGetRNNWeightSpaceSize(void *handle, void *rnn, size_t *size) { *size = SPACE; return 0; }

int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *x, size_t *work,
                              size_t *reserve) {
    *work = *reserve = SPACE;
    return 0;
}

int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t size, void *space, int gate,
                            void *matrix_shape, void **matrix, void *bias_shape, void **bias) {
    *matrix = *bias = space;
    return 0;
}

int cudnnGetTensorNdDescriptor(void *tensor, int room, int *type, int *rank, int *sizes,
                               int *strides) {
    *rank = room;
    for (int axis = 0; axis < room; axis++) sizes[axis] = strides[axis] = 1;
    return 0;
}
