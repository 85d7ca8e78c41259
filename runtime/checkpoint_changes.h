// What gives a checkpoint's tensors their meaning, and how a model that loads it may differ in that.
#pragma once

#include "runtime/checkpoint.h"
#include "runtime/weights.h"

// The adapters' scales, which parameters train, and the optimizer's constants.
void note_training(TensorWriter *writer, const Signature *signature);
// A checkpoint that records no scales takes those of the model.safetensors beside it, if there is one.
void borrow_lora_notes(TensorFile *checkpoint);

// Each adds a line for a difference. What the checkpoint does not record is taken to be the same.
void list_rescaled_adapters(TensorFile *checkpoint, const Signature *signature, Text *changes);
void list_other_changes(TensorFile *checkpoint, const Signature *signature, const Facts *facts,
                        Text *changes);
void list_optimizer_changes(TensorFile *checkpoint, const Signature *signature, Text *changes);
