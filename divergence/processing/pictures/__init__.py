"""Works out how a picture was resized, cropped, padded and scaled. Only this imports Pillow."""
