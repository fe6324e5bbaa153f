// The items of a list that one launch takes. The table is a kernel parameter, so it needs no copy
// to the GPU, and a CUDA graph captures it.

// Where an item lies in the grid. Its blocks are neighbours, and each takes one chunk of it.
struct ListPlace {
  int32_t firstBlock;
  int32_t length;
};

template <class Item, int Capacity>
struct ListTable {
  int64_t count;
  Item items[Capacity];

  // The last that starts at or before this block.
  FUSER_DEVICE const Item& itemOfBlock() const {
    int first = 0;
    for (int left = count; left > 1; left -= left / 2) {
      if (items[first + left / 2].place.firstBlock <= int32_t(blockIdx.x)) first += left / 2;
    }
    return items[first];
  }
};

template <int Chunk>
FUSER_DEVICE int32_t lengthOfChunk(const ListPlace& place, int32_t chunk) {
  const int32_t rest = place.length - Chunk * chunk;
  return rest < Chunk ? rest : Chunk;
}
